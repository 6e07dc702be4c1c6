from support.running_fixtures import converted, llama, one_thread  # noqa: F401
