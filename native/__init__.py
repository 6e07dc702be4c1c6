"""All that is not portable: C kernels, CPU detection and OS calls. Private."""
