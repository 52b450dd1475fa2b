"""Internal: modelled times, and the choices that rest on them. Nothing here measures anything."""
