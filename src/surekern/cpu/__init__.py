"""The layer that CPU kernels stand on. It knows no operator; docs/architecture.md explains it."""
