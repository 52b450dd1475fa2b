"""Internal: pictures of machines and plans, for the terminal, SVG and Graphviz."""
