"""The duality argument for a spec, in symbols that can be read, typeset and solved."""
