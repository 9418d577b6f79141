"""Each job that uses a model or a config without training has a file here, under the name of its command."""
