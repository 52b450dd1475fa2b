"""Internal: measures collectives, and checks what they return."""
