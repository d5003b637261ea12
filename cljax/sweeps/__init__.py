"""Many runs from one definition. Nothing here imports JAX until a run has to be trained."""
