"""What each message does to run state. Everything here works inside one `Step`, and commits with it."""
