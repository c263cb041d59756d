"""Pure builders: an LLMDeployment in, the dict of one Kubernetes object out."""
