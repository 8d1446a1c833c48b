"""Task balancers, which weight the losses or combine the gradients of several tasks."""
