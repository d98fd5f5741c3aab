"""Any model, seen through a detector of finite bandwidth that adds noise of its own."""
