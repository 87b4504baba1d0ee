"""Every private TensorFlow or Keras name that the package needs. No other code may use one."""
