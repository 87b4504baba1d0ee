"""The adapter for `tf_keras`. It is imported only once one of its objects has been seen."""
