"""Internal: the link graph of a machine, and the ways to obtain one.

A reader describes what its source says as a `Layout`, `complete` fills the gaps with marked assumptions, and
`Topology` answers questions about the result.
"""
