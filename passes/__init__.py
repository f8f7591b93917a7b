"""The built-in passes, one to a file. Use them by name: `hlopass.run(module, "cleanup")`."""
