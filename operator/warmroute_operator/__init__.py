"""The controller that turns an LLMDeployment into pods. Every module is private."""
