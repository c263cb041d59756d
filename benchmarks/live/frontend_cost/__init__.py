"""The CPU time and memory of our frontend, of vllm-router and of Dynamo's frontend, on the same back end."""
