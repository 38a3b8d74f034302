"""Code that a training run calls as it proceeds: the interface, and the TensorBoard and MLflow callbacks."""
