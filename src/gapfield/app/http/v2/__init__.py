"""The Open Inference Protocol, used by Triton and KServe clients."""
