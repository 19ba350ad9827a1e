"""Serves the web page of `gpuslice ui`. Each view's data comes from the code of the matching command."""
