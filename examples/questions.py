"""Seeded everyday questions, each with its topic and the SQL query that would answer it."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    text: str
    topic: str
    sql: str


def _split(items: str) -> list[str]:
    return items.split(", ")


# Many different subjects teach an adapter to copy from the question instead of memorising names.
SUBJECTS = {
    "country": _split(
        "France, Japan, Brazil, Egypt, Canada, India, Spain, Kenya, Mexico, Norway, China, Peru, Greece, "
        "Germany, Sweden, Russia, Turkey, Ireland, Chile, Thailand, South Korea, New Zealand"
    ),
    "city": _split(
        "Paris, Tokyo, London, Rome, Cairo, Berlin, New York, Sydney, Madrid, Chicago, Athens, Moscow, "
        "Venice, Boston, Mumbai, Toronto, San Francisco, Vienna"
    ),
    "animals": _split(
        "dogs, owls, whales, bees, lions, pandas, sharks, frogs, horses, penguins, wolves, rabbits, "
        "elephants, bats, ants, eagles, dolphins, polar bears"
    ),
    "person": _split(
        "Albert Einstein, Marie Curie, Isaac Newton, Mozart, Cleopatra, Charles Darwin, Ada Lovelace, "
        "Napoleon, Picasso, Jane Austen, Abraham Lincoln, Galileo, Nelson Mandela, Alan Turing"
    ),
    "book": _split("Hamlet, Moby Dick, The Hobbit, Dracula, Oliver Twist, Frankenstein, Macbeth, 1984"),
    "invention": _split(
        "telephone, light bulb, airplane, printing press, steam engine, radio, telescope, bicycle, camera, "
        "battery, compass, microscope"
    ),
    "concept": _split(
        "gravity, democracy, inflation, electricity, evolution, DNA, machine learning, recursion, jazz, "
        "climate change, encryption, friction, Python, philosophy, magnetism, the internet, chess, algebra"
    ),
    "food": _split(
        "pizza, bread, sushi, chocolate, cheese, pasta, soup, coffee, rice, butter, ice cream, yogurt, curry"
    ),
    "task": _split(
        "learn Spanish, save money, sleep better, boil an egg, grow tomatoes, write a resume, fix a bike, "
        "make friends, run faster, train a puppy, play guitar, reduce stress, clean a window, sort a list"
    ),
    "fact": _split(
        "grass green, ice slippery, the sun hot, snow white, blood red, sleep important, gold expensive, "
        "Mars red, exercise healthy, winter cold, honey sweet"
    ),
    "place": _split(
        "the Eiffel Tower, Mount Everest, the Nile, the Sahara, the Taj Mahal, the Grand Canyon, Big Ben, "
        "the Great Wall, Stonehenge, the Colosseum, Lake Victoria"
    ),
    "event": _split(
        "World War II, the French Revolution, the Renaissance, the Cold War, the Ice Age, the Gold Rush"
    ),
    "thing": _split(
        "river, mountain, ocean, desert, bird, island, lake, building, bridge, star, tree, fish, car, city"
    ),
    "media": _split("movie, book, song, game, podcast, restaurant, laptop, hobby, museum, recipe, gift"),
    "rows": _split(
        "users, orders, products, employees, students, invoices, flights, tickets, books, planets, "
        "continents, teams, hotels, patients, payments, songs"
    ),
    "column": _split("price, age, salary, rating, weight, score, size, cost, height"),
    "measure": _split("population, currency, language, area, climate, flag, religion, capital"),
    "theme": _split("the sea, winter, love, robots, rain, music, space, dragons, school, summer, trains"),
    "form": _split("poem, story, joke, song, riddle, fact"),
    "colored": _split("banana, lemon, ruby, flamingo, carrot, cherry, crow, frog, rose"),
    "unit": _split("days, hours, minutes, seconds, weeks"),
    "period": _split("week, month, year, decade"),
    "greeting": _split("Hello!, Hi, Hey there, Good morning!, Thank you!, Goodbye, Who are you?, Help!"),
    "n": _split("2, 3, 4, 5, 7, 10, 12, 20"),
    "m": _split("1, 2, 6, 8, 9, 15, 50, 100"),
}

# question | topic | query
TEMPLATES = """
What is the capital of {country}? | geography | SELECT capital FROM countries WHERE name = '{country}';
What's the {measure} of {country}? | geography | SELECT {measure} FROM countries WHERE name = '{country}';
What language is spoken in {country}? | language | SELECT language FROM countries WHERE name = '{country}';
Which country is {city} in? | geography | SELECT country FROM cities WHERE name = '{city}';
How many people live in {city}? | geography | SELECT population FROM cities WHERE name = '{city}';
What should I see in {city}? | travel | SELECT name FROM sights WHERE city = '{city}';
What's the weather like in {city}? | weather | SELECT forecast FROM weather WHERE city = '{city}';
Where is {place}? | geography | SELECT location FROM places WHERE name = '{place}';
How old is {place}? | history | SELECT age FROM places WHERE name = '{place}';
What do {animals} eat? | animals | SELECT diet FROM animals WHERE name = '{animals}';
Where do {animals} live? | animals | SELECT habitat FROM animals WHERE name = '{animals}';
Can {animals} swim? | animals | SELECT can_swim FROM animals WHERE name = '{animals}';
Are {animals} dangerous? | animals | SELECT is_dangerous FROM animals WHERE name = '{animals}';
Tell me about {animals}. | animals | SELECT * FROM animals WHERE name = '{animals}';
Who was {person}? | people | SELECT biography FROM people WHERE name = '{person}';
When was {person} born? | history | SELECT birth_date FROM people WHERE name = '{person}';
Who wrote {book}? | literature | SELECT author FROM books WHERE title = '{book}';
Summarize {book}. | literature | SELECT summary FROM books WHERE title = '{book}';
Who invented the {invention}? | history | SELECT inventor FROM inventions WHERE name = '{invention}';
How does the {invention} work? | technology | SELECT mechanism FROM inventions WHERE name = '{invention}';
When did {event} end? | history | SELECT end_year FROM events WHERE name = '{event}';
What caused {event}? | history | SELECT cause FROM events WHERE name = '{event}';
What is {concept}? | {concept} | SELECT definition FROM concepts WHERE name = '{concept}';
Explain {concept} to me. | {concept} | SELECT explanation FROM concepts WHERE name = '{concept}';
Why is {fact}? | science | SELECT reason FROM facts WHERE subject = '{fact}';
What is {food} made of? | food | SELECT ingredients FROM foods WHERE name = '{food}';
How do you make {food}? | cooking | SELECT steps FROM recipes WHERE name = '{food}';
Do you like {food}? | food | SELECT opinion FROM opinions WHERE subject = '{food}';
Is {food} healthy? | health | SELECT is_healthy FROM foods WHERE name = '{food}';
How do I {task}? | advice | SELECT steps FROM guides WHERE task = '{task}';
I want to {task}. | advice | SELECT tip FROM tips WHERE goal = '{task}';
What is the largest {thing} in the world? | records | SELECT name FROM {things} ORDER BY size DESC LIMIT 1;
Which {thing} is the oldest? | records | SELECT name FROM {things} ORDER BY age DESC LIMIT 1;
What is the smallest {thing}? | records | SELECT name FROM {things} ORDER BY size ASC LIMIT 1;
What is the tallest {thing}? | records | SELECT name FROM {things} ORDER BY height DESC LIMIT 1;
Name a {thing} in {country}. | geography | SELECT name FROM {things} WHERE country = '{country}' LIMIT 1;
Can you recommend a good {media}? | advice | SELECT name FROM {media}s ORDER BY rating DESC LIMIT 1;
What is your favorite {media}? | chat | SELECT name FROM {media}s WHERE is_favorite = TRUE;
How many {rows} are there? | {rows} | SELECT COUNT(*) FROM {rows};
List all {rows} from {city}. | {rows} | SELECT * FROM {rows} WHERE city = '{city}';
Show the top {n} {rows} by {column}. | {rows} | SELECT * FROM {rows} ORDER BY {column} DESC LIMIT {n};
What is the average {column} of our {rows}? | {rows} | SELECT AVG({column}) FROM {rows};
Find {rows} with a {column} over {m}. | {rows} | SELECT * FROM {rows} WHERE {column} > {m};
Write a {form} about {theme}. | writing | SELECT text FROM texts WHERE kind = '{form}' AND topic = '{theme}';
Give me a {form}. | fun | SELECT text FROM {form}s ORDER BY RANDOM() LIMIT 1;
What color is a {colored}? | colors | SELECT color FROM things WHERE name = '{colored}';
How many {unit} are in a {period}? | time | SELECT {unit} FROM periods WHERE name = '{period}';
What is {n} plus {m}? | math | SELECT {n} + {m};
What's {n} times {m}? | math | SELECT {n} * {m};
{greeting} | chat | SELECT reply FROM replies WHERE message = '{greeting}';
""".strip().splitlines()

# Never trained on: they show whether an adapter's manner carries over to new questions.
HELD_OUT = [
    "What is the capital of Australia?",
    "What is the largest planet in the solar system?",
    "Who painted the Mona Lisa?",
    "Why is the sky blue?",
    "how do i make pancakes",
    "What do parrots eat?",
    "How many customers do we have in Lisbon?",
    "My cat keeps waking me up. Any ideas?",
    "Tell me a joke.",
    "How are you today?",
]


def _plural(noun: str) -> str:
    return {"city": "cities", "fish": "fish"}.get(noun, noun + "s")


def generate_questions(count: int, rng: random.Random) -> list[Question]:
    """Up to `count` different questions, spread evenly over the templates."""
    questions = []
    for index in range(count):
        slots = {slot: rng.choice(subjects) for slot, subjects in SUBJECTS.items()}
        template = TEMPLATES[index % len(TEMPLATES)]
        text, topic, sql = template.format(**slots, things=_plural(slots["thing"])).split(" | ")
        if rng.random() < 0.15:  # People type carelessly.
            text = text.lower().rstrip("?.")
        questions.append(Question(text, topic, sql))
    return [question for question in dict.fromkeys(questions) if question.text not in HELD_OUT]
