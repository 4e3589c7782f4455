"""LoRAs. Those of a picture model are merged into its weights, and those of a text model add steps to its plan."""
