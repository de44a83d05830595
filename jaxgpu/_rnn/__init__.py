"""Recurrent layers. A call passes through api, checks, layer and op to cuda or reference."""
