"""The deployment schema, and ready deployments as YAML."""
