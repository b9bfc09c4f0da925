print("toolkit imported")
