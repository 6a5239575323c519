"""Names to nodes, and nodes to sizes and bytes. Each view is a module or a sub-package."""
