"""What `watch` reads on every step.

`modules` reads the forward pass, `backward` its gradients, and `weights` the parameters. `places`
says what is watched of each module. On a GPU, `waiting` has many tensors share a launch.
"""
