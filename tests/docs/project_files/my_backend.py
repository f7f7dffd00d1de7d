async def find_slots(day):
    return ["9 am", "3 pm"]


async def add_booking(name, day, time, *, key):
    return f"Booked {name} for {day} at {time}."
