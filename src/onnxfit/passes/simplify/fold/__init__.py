"""Computing now what does not depend on the inputs."""
