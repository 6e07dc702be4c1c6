"""Paging the experts of a mixture through a fixed amount of memory."""
