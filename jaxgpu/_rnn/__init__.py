"""Recurrent layers. A call passes through api, checks, layer and op, then routes or reference."""
