"""What only Keras knows of an incident: the data set, and the values in its logs."""
