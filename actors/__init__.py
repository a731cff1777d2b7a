"""The Ray actors: workers, connectors, and the fleet that keeps them alive."""
