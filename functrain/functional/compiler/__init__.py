"""All that touches the internals of torch's compiler."""
