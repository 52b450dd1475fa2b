"""Internal: the collectives. Import `Communicator` from `topocomm`."""
