# Implied by a task, which brings its own model.
name: task
