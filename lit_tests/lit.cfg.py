from hlopass.testing import configure_lit

configure_lit(config, __file__)  # noqa: F821  lit supplies `config`.
