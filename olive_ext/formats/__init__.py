"""What a build stores and a runtime reads: the spec, the manifest, the output folder and footprints."""
