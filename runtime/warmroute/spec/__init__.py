"""The LLMDeployment resource, shared by the operator and `warmroute up`."""
