from cueline import Agent

agent = Agent(greeting="Hello!")
