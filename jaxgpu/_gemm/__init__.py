"""Matrix products. A call passes through api and broadcast to op, then cuda or reference."""
