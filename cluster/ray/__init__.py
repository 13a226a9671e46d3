"""All that touches Ray's internals. Each use gives its reason, and has a test that fails if Ray moves it."""
