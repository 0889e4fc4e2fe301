"""Every public call: its signature, its docstring, and the checks of its arguments."""
