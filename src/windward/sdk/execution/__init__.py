"""What a running task uses: its context, task instance, XComs, Variables, connections and templates."""
