"""Where does the time go?"""
