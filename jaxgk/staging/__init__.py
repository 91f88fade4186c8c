"""The primitive that carries a user's jaxpr through JAX's transformations to lowering, where it is rewritten."""
