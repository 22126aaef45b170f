"""Several hosts: shared memory within each, and gloo between them."""
