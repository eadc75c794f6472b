"""The process that runs user code: it loads a file, and runs a task or a callback."""
