async def is_ready(response):
    return response.json()["ready"]
