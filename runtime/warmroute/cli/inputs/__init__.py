"""The inputs of `warmroute run` that have a job to finish, and no port to serve."""
