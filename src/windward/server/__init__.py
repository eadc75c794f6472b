"""The server process: leader election, the leader's loop, the API for workers, and storage of logs and large XComs."""
