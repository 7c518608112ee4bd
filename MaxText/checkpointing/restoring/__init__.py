"""Reading one step into a template on all processes: who reads which chunk, the exchange, and the devices.

It may import `directory`, `format` and `arrays`.
"""
