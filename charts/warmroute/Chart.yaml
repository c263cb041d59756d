apiVersion: v2
name: warmroute
description: LLM serving that routes each request to the worker that holds its prefix
type: application
version: 0.2.0
appVersion: 0.2.0
# The frontend's preStop pause uses the sleep action.
kubeVersion: ">=1.30.0-0"
