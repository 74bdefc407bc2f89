"""The GaitDef network, its presets and its file format."""
