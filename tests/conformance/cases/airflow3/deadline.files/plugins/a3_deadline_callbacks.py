"""The callback behind the deadline case."""


async def write_down(path, label, context):
    with open(path, "a") as notes:
        notes.write(f"{label} {context['dag_run']['dag_id']} {context['dag_run']['dag_run_id']}")
